PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE applied (id PRIMARY KEY, record TEXT);
CREATE TABLE keys (name TEXT PRIMARY KEY, record TEXT);
INSERT INTO "keys" VALUES('équipe','{"sha256":"2c70e12b7a0646f92279f427c7b38e7334d8e5389cff167a1dc30e73f826b683","principal":{"name":"équipe","id":"2c70e12b7a0646f9","is_admin":false,"models":["a"],"rpm":6,"tpm":70},"created":1798700000.5}');
COMMIT;
