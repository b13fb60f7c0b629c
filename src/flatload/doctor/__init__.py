"""Record a run, diagnose the record, render the report.

    the script's processes                      the doctor's process
    probe/ ---- notes, as datagrams ---->  recording/  <---- /proc
                                               | Record (record.py)
                                           diagnosis/
                                               | Report (report.py)
                                           rendering/

Only the probe runs inside the script, and only its inspecting half imports torch.
"""
