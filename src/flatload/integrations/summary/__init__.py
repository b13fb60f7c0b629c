"""The summary that ends `flatload run`.

    each training process                     one process on each machine
    reporter ---- notes, as datagrams ---->   monitor  <---- /proc
                                                 |
                                       text, rank_copies

The command replaces `flatload run`, so the monitor is no parent of anything, and outlives a job that is killed. A
*leader* is a Python process that no other Python of the run on its machine has started: the script, `torchrun`, or each
task of `srun`. The last leader to exit waits for the summary, which thus comes before the shell's prompt, and before a
scheduler or a container ends whatever is left.
"""
