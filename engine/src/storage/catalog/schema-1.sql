-- Times are microseconds since 1970. Settings are the JSON of `Settings`, in ../settings.rs.

-- Every checkpoint that is whole on disk and that a row below rests on.
CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY,
    sealed_at INTEGER NOT NULL,
    -- The 16-byte ids of all the layers that it names, as one zstd frame.
    layers BLOB NOT NULL
) STRICT;

CREATE TABLE templates (
    key TEXT PRIMARY KEY,
    recipe TEXT NOT NULL,
    checkpoint TEXT NOT NULL REFERENCES checkpoints
) STRICT;
CREATE INDEX templates_by_checkpoint ON templates (checkpoint);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    name TEXT UNIQUE,
    template TEXT NOT NULL,
    cpus INTEGER NOT NULL,
    memory_bytes INTEGER NOT NULL,
    disk_bytes INTEGER NOT NULL,
    parent TEXT,
    created_at INTEGER NOT NULL,
    state TEXT NOT NULL,
    reason TEXT,
    checkpoint TEXT NOT NULL REFERENCES checkpoints,
    console BLOB NOT NULL,
    settings TEXT NOT NULL
) STRICT;
CREATE INDEX sandboxes_by_checkpoint ON sandboxes (checkpoint);

-- The checkpoints that users asked for.
CREATE TABLE kept (
    checkpoint TEXT PRIMARY KEY REFERENCES checkpoints,
    name TEXT UNIQUE,
    sandbox TEXT NOT NULL,
    template TEXT NOT NULL,
    cpus INTEGER NOT NULL,
    memory_bytes INTEGER NOT NULL,
    disk_bytes INTEGER NOT NULL,
    settings TEXT NOT NULL,
    expires_at INTEGER
) STRICT;

-- One row for each sandbox and kept checkpoint; see lineage.rs. Processor time is in microseconds.
CREATE TABLE lineage (
    id TEXT PRIMARY KEY,
    origin TEXT,
    head TEXT,
    cpu INTEGER NOT NULL,
    budget TEXT
) STRICT, WITHOUT ROWID;

CREATE TABLE budgets (
    id TEXT PRIMARY KEY,
    cpu_limit INTEGER NOT NULL,
    cpu_spent INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The templates that users built. A build goes with its last tag. Its other shapes are rows of `templates`,
-- whose keys start with NAME@ID.
CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    -- The JSON of `Blueprint`, in ../library.rs.
    blueprint TEXT NOT NULL,
    checkpoint TEXT NOT NULL REFERENCES checkpoints,
    -- The disk alone, from before the start command. A probe guest has none.
    files TEXT REFERENCES checkpoints
) STRICT;
CREATE INDEX builds_by_name ON builds (name);
CREATE INDEX builds_by_checkpoint ON builds (checkpoint);
CREATE INDEX builds_by_files ON builds (files);

CREATE TABLE tags (
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    build TEXT NOT NULL REFERENCES builds,
    assigned_at INTEGER NOT NULL,
    PRIMARY KEY (name, tag)
) STRICT;

-- The build cache: the disk after each step, under a hash of all that led to it.
CREATE TABLE steps (
    key TEXT PRIMARY KEY,
    checkpoint TEXT NOT NULL REFERENCES checkpoints,
    used_at INTEGER NOT NULL
) STRICT;

-- With a store: each of the bucket's records as this daemon last read or wrote it.
CREATE TABLE records (
    key TEXT PRIMARY KEY,
    etag TEXT NOT NULL,
    json TEXT NOT NULL
) STRICT;

-- With a store: the layers and manifests in the bucket that this daemon relies on.
CREATE TABLE objects (
    key TEXT PRIMARY KEY,
    len INTEGER NOT NULL,
    head INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
