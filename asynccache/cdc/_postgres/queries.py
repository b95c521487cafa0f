"""The queries behind the checks in `catalog`.

They read the catalogs directly, because the views and functions over them lock the tables, and
would wait for a migration.
"""

SERVER = """
SELECT current_setting('server_version_num')::int / 10000 AS version,
       current_setting('wal_level') AS wal_level,
       current_setting('max_slot_wal_keep_size') AS keep,
       current_setting('synchronous_standby_names') AS standbys,
       current_setting('max_wal_senders')::int AS senders,
       current_setting('max_replication_slots')::int AS slots,
       (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> %(name)s) AS taken,
       EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = %(name)s
               AND (database, plugin) IS DISTINCT FROM (current_database(), 'pgoutput')) AS clash,
       pg_is_in_recovery() AS standby,
       quote_ident(current_user) AS role,
       EXISTS (SELECT FROM pg_roles
               WHERE (rolname = current_user AND (rolsuper OR rolreplication))
                  OR (rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER'))) AS replicates,
       has_database_privilege(current_database(), 'CREATE') AS creates
"""
PUBLICATION = """
SELECT oid, xmin::text AS version, puballtables AS everything,
       pg_has_role(pubowner, 'USAGE') AS own,
       pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AS complete,
       to_jsonb(p) ->> 'pubgencols' = 'n' AS omits_generated
FROM pg_publication p WHERE pubname = %(name)s
"""
FIND = """
SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE relname = %(table)s
  AND (nspname = %(schema)s OR %(schema)s = '' AND pg_table_is_visible(c.oid))
"""
NAMES = """
SELECT CASE WHEN pg_table_is_visible(c.oid) THEN relname ELSE nspname || '.' || relname END AS name
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE relkind IN ('r', 'p') AND nspname NOT IN ('pg_catalog', 'information_schema')
"""
# Partitions are followed through their table, and an extension's tables are its own business.
TABLES = """
SELECT nspname, relname, pg_table_is_visible(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND nspname <> 'pg_catalog'
  AND (nspname = %(schema)s OR %(schema)s = '' AND pg_table_is_visible(c.oid))
  AND NOT EXISTS (SELECT FROM pg_depend
                  WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e'))
ORDER BY relname
"""
# The first five columns are part of a table's shape.
COLUMNS = """
WITH RECURSIVE typed AS (
    SELECT attnum, atttypid AS type FROM pg_attribute WHERE attrelid = %(oid)s
    UNION SELECT attnum, typbasetype FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd'
)
SELECT attname AS name, CASE typtype WHEN 'e' THEN 'enum' ELSE typname END AS type,
       attgenerated <> '' AS generated, a.xmin::text AS version,
       ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid IN (t.oid, typelem)
             ORDER BY enumsortorder) AS labels,
       EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype IN ('p', 'f')
               AND attnum = ANY (conkey)) AS key,
       EXISTS (SELECT FROM pg_collation o
               WHERE o.oid = attcollation AND NOT collisdeterministic) AS loosely_compared
FROM pg_attribute a JOIN typed USING (attnum) JOIN pg_type t ON t.oid = type AND typtype <> 'd'
WHERE attrelid = %(oid)s AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
# The table with its partitions and heirs. A transaction that was open when one of them was
# published may have written to it unseen, so `settled` changes the shape when those have ended.
# PostgreSQL rejects updates if a publication omits a column of the replica identity: `virtual`
# columns always are, and `narrowed_by` is another publication that omits some.
MEMBERS = """
WITH RECURSIVE family AS (
    SELECT %(oid)s::oid AS oid, ARRAY[%(oid)s::oid] AS line
    UNION SELECT inhrelid, CASE WHEN relispartition THEN line ELSE '{}' END || inhrelid
    FROM family JOIN pg_inherits ON inhparent = family.oid JOIN pg_class c ON c.oid = inhrelid
)
SELECT c.oid, format('%%I.%%I', nspname, relname) AS name, relkind AS kind,
       relpersistence = 'p' AS logged, relreplident = 'f' AS whole,
       pg_has_role(relowner, 'USAGE') AS own,
       ARRAY(SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid
             WHERE indrelid = c.oid AND indimmediate AND indisvalid
               AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
               AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
       ) AS identity,
       EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v') AS virtual,
       (SELECT min(pubname::text) FROM pg_publication o
        LEFT JOIN pg_publication_rel r ON r.prpubid = o.oid AND r.prrelid = ANY (line)
        WHERE o.oid IS DISTINCT FROM %(publication)s AND (pubupdate OR pubdelete)
          AND (puballtables OR r.oid IS NOT NULL)
          AND (to_jsonb(r) ->> 'prattrs' IS NOT NULL OR to_jsonb(o) ->> 'pubgencols' = 'n' AND
               EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 's'))
       ) AS narrowed_by,
       ARRAY(WITH RECURSIVE above AS (
                 SELECT c.oid UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = oid
             ) SELECT relname::text FROM above JOIN pg_class USING (oid)
       ) AS names,
       p.oid AS listing,
       coalesce(to_jsonb(p) ->> 'prqual', to_jsonb(p) ->> 'prattrs') IS NOT NULL AS filtered,
       age(p.xmin) > age(pg_snapshot_xmin(pg_current_snapshot())::xid) AS settled
FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN pg_publication_rel p ON p.prpubid = %(publication)s AND p.prrelid = ANY (line)
WHERE relkind <> 'p' ORDER BY c.oid, p.oid
"""
UNWANTED = """
SELECT format('%%I.%%I', nspname, relname) AS name
FROM pg_publication_rel p JOIN pg_class c ON c.oid = prrelid
JOIN pg_namespace n ON n.oid = relnamespace
WHERE prpubid = %(publication)s AND p.oid <> ALL (%(wanted)s::oid[]) AND relkind = 'r'
"""
