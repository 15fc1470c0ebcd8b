"""A conversation, the records that it is stored as, and the contract with a store."""
