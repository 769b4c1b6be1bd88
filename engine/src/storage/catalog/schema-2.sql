-- What version 2 adds to version 1.

-- The disk of each sandbox whose guest has flushed since its checkpoint was sealed; see ../storage/disk_journal.rs.
CREATE TABLE disks (
    sandbox TEXT PRIMARY KEY REFERENCES sandboxes,
    -- A checkpoint of files alone. The log of later flushes is named after it.
    checkpoint TEXT NOT NULL REFERENCES checkpoints,
    -- Set for a fork, which has only so many bytes of its parent's log.
    log_end INTEGER
) STRICT, WITHOUT ROWID;
CREATE INDEX disks_by_checkpoint ON disks (checkpoint);
