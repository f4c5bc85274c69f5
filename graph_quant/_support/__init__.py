"""What every part uses: errors, versions, copying, and the private names of torch."""
