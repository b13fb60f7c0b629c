"""The part of the doctor that runs inside the watched processes, and tells the recorder what they hold.

It starts no thread, and works only inside a loader's own calls. It must not cause what it looks for, so:
- it samples large containers, since touching an object copies its page while forked workers share it;
- it never collects garbage, nor lets its own allocations trigger a collection;
- it keeps no reference to the program's objects, and runs none of the program's code of its own accord.
"""
