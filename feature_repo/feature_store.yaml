# Paths are relative to this folder, which `firstlight init` copies into the home.
# Firstlight replaces `project` with its `instance` setting.
project: firstlight
provider: local
registry: ../data/features/registry.db
offline_store:
  type: duckdb
online_store:
  type: sqlite
  path: ../data/features/online.db
entity_key_serialization_version: 3
