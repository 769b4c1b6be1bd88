-- What version 3 adds to version 2.

-- Outside the default project, the names in these two tables, and in `builds` and `tags`, are PROJECT=NAME.
ALTER TABLE sandboxes ADD COLUMN project TEXT NOT NULL DEFAULT 'default';
ALTER TABLE kept ADD COLUMN project TEXT NOT NULL DEFAULT 'default';

-- Projects, keys, volumes, secrets, webhooks and the proxy's authority. Their types are in ../../team/.
CREATE TABLE documents (
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (kind, key)
) STRICT, WITHOUT ROWID;

-- The JSON of `EventInfo`. A stream is a project's name, or that and `/network`.
CREATE TABLE events (
    stream TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (stream, sequence)
) STRICT, WITHOUT ROWID;

-- What the sandboxes with one set of labels used on one day, counted from 1970.
CREATE TABLE usage (
    project TEXT NOT NULL,
    day INTEGER NOT NULL,
    labels TEXT NOT NULL,
    cpu_seconds REAL NOT NULL,
    memory_gib_seconds REAL NOT NULL,
    PRIMARY KEY (project, day, labels)
) STRICT, WITHOUT ROWID;
