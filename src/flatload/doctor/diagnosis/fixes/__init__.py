"""What to do about each cause.

A fix is text in which the lines to paste are indented by four spaces. Where the program's source shows the line at
fault, the fix gives that line corrected. Each alternative starts on a line that begins with "Or".
"""
