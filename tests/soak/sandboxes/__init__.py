"""Lasting sandboxes are used in every way, while Governor's helpers and its engine are killed at random.

Each of a few threads, the **lanes**, opens one sandbox after another. The time that it spends with one is a **visit**.
A visit is mostly plain commands, with **scenes** between them. A scene uses one feature, such as a merge or a network,
and checks what comes of it. `scenes.py` lists them, and says how often each is played.

A check raises `Fault` for what is wrong in any case. It raises `Mishap` for what is wrong unless a blow has hit that
very visit, which `blows.py` decides. Either one ends the visit.
"""
