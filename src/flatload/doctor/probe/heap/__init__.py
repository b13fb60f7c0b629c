"""Taking a heap snapshot: its roots, and what each of them holds."""
