"""State folders, as the operator's commands and the service read them and act on them.

`own` is this process's. Root reaches any other through a `delegate`, a process that has only the rights of the folder's
user and answers in JSON, so that root never loads that user's marshal data or acts on what it names.
"""
