PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE applied (id PRIMARY KEY, record TEXT);
INSERT INTO "applied" VALUES(1,'{"source":"/etc/fma/c.yaml","source_digest":"3cd48e46d787f685dca4759c3b8f99ef7e5074a9dd9e95d195935389b94a9e04","served_digest":"f2f8f9b829d21ecafc9f51aaf0a03437f23f6e4224ab7bda4bd05564d8c9b9f5","models":{"a":{"model":"org/a"},"b":{"model":"org/b","args":["--chat-template","# ${x} ''y''\n","--hf-overrides","{\"a\": [1, 2]}"],"env":{"TOKEN":"${NOT_A_VARIABLE}"},"aliases":["yes","1.10"],"gpu":"20GiB","replicas":{"min":1,"max":2},"idle_sleep":300.0}},"differs_from_source":true,"as_in_source":["a"],"weights":{"b":{"commit":"1111111111111111111111111111111111111111"}}}');
COMMIT;
