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
    settings TEXT NOT NULL
) STRICT;
