"""What a pool's shared memory holds, and the locks that guard it. Nothing here knows what is being cached."""
