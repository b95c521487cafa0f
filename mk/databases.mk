# Change capture against real MariaDB and PostgreSQL servers.

DATABASES := .tools/databases

.PHONY: test-databases databases

test-databases: redis databases
	$(BIN)/pytest tests/databases $(ARGS)

# The benchmarks that need a database run when ARGS names them, or begins with no name.
bench: $(if $(filter-out -%,$(firstword $(ARGS))),$(if $(filter capture tenants,$(ARGS)),databases),databases)

# Says which servers will be used. Status 3 means that local ones are needed, and are missing.
databases: $(ENV)
	@$(BIN)/python -m tests.databases.servers || { [ $$? = 3 ] && \
		tests/databases/unpack-servers $(DATABASES) && $(BIN)/python -m tests.databases.servers; }
