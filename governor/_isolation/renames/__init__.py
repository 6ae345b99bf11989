"""Making a folder on an overlay renamable, at the moment when a command renames it.

The kernel refuses, with EXDEV, to rename a folder that a lower layer has a part in. Its own remedy, `redirect_dir`,
takes real root, and would give layers a format that nothing else reads. So a seccomp filter stops each rename and asks
(`questions.py`). The answerer (`answerer.py`) replaces such a folder with an equal one that is wholly in the upper
layer (`folders.py`), and lets the call go on. The kernel then makes the rename, with the caller's own rights.
"""
