"""All that passes between a caller and its helpers.

`specs` says what a box and a command are to be, `messages` lists what a caller and a keeper say to each other, and
`spawning` what a keeper and its spawner do. A `Connection` carries them over the framing in `wire`.
"""
