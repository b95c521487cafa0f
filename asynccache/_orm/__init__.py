"""What the SQLAlchemy and Django integrations share: transactions, their debts, and `track`."""
