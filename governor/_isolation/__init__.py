"""What a box's commands see of the host: files, processes and the network.

`base.Isolation` is the interface, and `choice` picks the kind. Nothing outside this package asks which one is in use.
"""
