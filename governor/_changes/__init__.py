"""What an agent did to a `bind_cow` folder: comparing, patches, merging into the user's files, branches and undo.

    host folder -> base -> + the sandbox's layers -> differences -> a patch, a merge into the host, or a branch

`work.py` makes the one list of differences, and `review.py` has each thing that a user can ask for. All of it runs in
the caller's process, on a snapshot or on a draft of a live sandbox. An agent's git folder is only ever read as data:
git runs on the user's repository, or on a scratch one whose settings are ours.
"""
