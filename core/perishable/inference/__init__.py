"""The fitting methods: MAP, NUTS, variational inference, and fitting to labelled queries."""
