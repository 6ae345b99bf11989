"""What an operator uses: the service, the doctor, and reading other users' state folders."""
