"""State folders, as the operator's commands and the service read them and act on them.

The module `own` handles this process's folder. Root reaches any other through a `delegate`: a process that has only the
rights of the folder's user, and that answers in JSON. So root never loads that user's marshal data, and never acts on
the processes and paths that the data names.
"""
