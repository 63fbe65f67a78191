-- Ledger format version 1. Later releases must go on reading this, so never change it.
CREATE TABLE events (id);
CREATE TABLE forebay_ledger (target TEXT NOT NULL, stream TEXT NOT NULL, low BIGINT NOT NULL, ranges TEXT NOT NULL, pruned_below BIGINT, version SMALLINT NOT NULL, PRIMARY KEY (target, stream, low)) WITHOUT ROWID;
-- 0 to 4, and 7 to 9.
INSERT INTO forebay_ledger VALUES ('events', 'run', -9223372036854775808, '[0,5,2,3]', NULL, 1);
-- Pruned below 100; then 100, 102, 200 and 201, on two pages.
INSERT INTO forebay_ledger VALUES ('events', 'broker', -9223372036854775808, '[]', 100, 1);
INSERT INTO forebay_ledger VALUES ('events', 'broker', 100, '[100,1,1,1]', NULL, 1);
INSERT INTO forebay_ledger VALUES ('events', 'broker', 200, '[200,2]', NULL, 1);
