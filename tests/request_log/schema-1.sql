-- A request log as schema version 1 stores it. Never regenerate this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE progress (job TEXT PRIMARY KEY, done INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "progress" VALUES('json lines',1);
INSERT INTO "progress" VALUES('sender gateway',1);
CREATE TABLE requests (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    time REAL NOT NULL,
    key TEXT,
    model TEXT,
    name TEXT,
    route TEXT NOT NULL,
    stream INTEGER NOT NULL,
    status INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    error TEXT,
    start TEXT,
    engine TEXT,
    wait_ms INTEGER NOT NULL,
    waits_ms TEXT NOT NULL,  -- A JSON object.
    waited_for TEXT,
    paused_ms INTEGER,
    first_token_ms INTEGER,
    total_ms INTEGER NOT NULL,
    prompt_tokens INTEGER,
    completion_tokens INTEGER
);
INSERT INTO "requests" VALUES(1,'stored',1700000000.5,'alice','a',NULL,'/v1/completions',0,200,'ok',NULL,'awake',NULL,2,'{"wake":2}',NULL,NULL,NULL,5,3,7);
CREATE TABLE snapshots (
    total INTEGER NOT NULL,
    time INTEGER NOT NULL,
    requests INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    uncounted INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    completion_tokens INTEGER NOT NULL DEFAULT 0,
    prompts_counted INTEGER NOT NULL DEFAULT 0,
    completions_counted INTEGER NOT NULL DEFAULT 0,
    gpu_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (total, time)
) WITHOUT ROWID;
INSERT INTO "snapshots" VALUES(1,1699999980,0,0,0,0,0,0,0,0);
INSERT INTO "snapshots" VALUES(2,1699999980,0,0,0,0,0,0,0,0);
CREATE TABLE totals (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    last_snapshot INTEGER NOT NULL DEFAULT 0,
    requests INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    uncounted INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    completion_tokens INTEGER NOT NULL DEFAULT 0,
    prompts_counted INTEGER NOT NULL DEFAULT 0,
    completions_counted INTEGER NOT NULL DEFAULT 0,
    gpu_ms INTEGER NOT NULL DEFAULT 0,
    UNIQUE (kind, name)
);
INSERT INTO "totals" VALUES(1,'key','alice',1699999980,1,0,0,3,7,1,1,0);
INSERT INTO "totals" VALUES(2,'model','a',1699999980,1,0,0,3,7,1,1,0);
CREATE INDEX requests_by_id ON requests (id);
CREATE INDEX requests_by_time ON requests (time);
CREATE INDEX requests_by_key ON requests (key, number, model, name);
CREATE INDEX requests_by_model ON requests (model, number, name);
CREATE INDEX refusals ON requests (number) WHERE start IS NULL AND status BETWEEN 400 AND 498;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('requests',1);
COMMIT;
