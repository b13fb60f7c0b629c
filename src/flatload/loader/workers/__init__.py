"""Starting, watching and replacing workers, which are processes, threads or the consumer itself."""
