"""What the runs of a pool share: its membership, its queue, its ledger, and the rules for admitting and lending."""
