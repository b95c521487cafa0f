-- The rows that catalog.py describes.
-- Spelling out a view locks its tables, and must not wait for a migration that has one of them.
WITH spaces AS (
    SELECT oid FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$)'
        AND set_config('lock_timeout', '100ms', true) <> ''
), relations AS (
    SELECT oid, relname::text AS name, relkind FROM pg_class
    WHERE relkind IN ('r', 'p', 'm', 'f', 'v') AND relnamespace IN (SELECT oid FROM spaces)
), columns AS (
    SELECT r.oid, r.name AS owner, attname::text AS name, attnum, attgenerated <> '' AS computed,
        atthasdef OR attidentity <> '' OR typdefault IS NOT NULL AS filled
    FROM relations r JOIN pg_attribute ON attrelid = r.oid JOIN pg_type t ON t.oid = atttypid
    WHERE relkind IN ('r', 'p') AND attnum > 0 AND NOT attisdropped
), kin AS (
    SELECT child.name AS child, parent.name AS parent FROM pg_inherits
    JOIN relations child ON child.oid = inhrelid JOIN relations parent ON parent.oid = inhparent
), links AS (
    SELECT p.owner AS parent, p.name AS parent_column, c.owner AS child, c.name AS child_column,
        confdeltype, confupdtype
    FROM pg_constraint, unnest(conkey, confkey) AS pair (child, parent), columns c, columns p
    WHERE contype = 'f' AND (c.oid, c.attnum) = (conrelid, pair.child)
        AND (p.oid, p.attnum) = (confrelid, pair.parent)
)
SELECT 'table', name, count(*)::text, '', '', '' FROM relations WHERE relkind <> 'v' GROUP BY name
UNION SELECT 'column', owner, name, count(*)::text, '', '' FROM columns
    WHERE has_column_privilege(oid, attnum, 'SELECT') AND has_any_column_privilege(oid, 'UPDATE')
    GROUP BY owner, name
UNION SELECT 'default', owner, name, '', '', '' FROM columns WHERE filled
UNION SELECT 'view', name, pg_get_viewdef(oid), '', '', '' FROM relations WHERE relkind = 'v'
-- A row-level policy may read other tables.
UNION SELECT 'view', name, pg_get_expr(polqual, polrelid), '', '', ''
    FROM pg_policy JOIN relations r ON r.oid = polrelid WHERE polqual IS NOT NULL
UNION SELECT 'routine', proname::text,
        CASE WHEN prosrc = '' THEN pg_get_functiondef(p.oid) ELSE prosrc END, '', '', ''
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang
    WHERE pronamespace IN (SELECT oid FROM spaces) AND lanname NOT IN ('c', 'internal')
UNION SELECT 'trigger', name, proname || ' ' || encode(tgargs, 'escape'), '', '', ''
    FROM pg_trigger JOIN relations r ON r.oid = tgrelid JOIN pg_proc p ON p.oid = tgfoid
    WHERE NOT tgisinternal
UNION SELECT 'trigger', name, pg_get_ruledef(w.oid), '', '', ''
    FROM pg_rewrite w JOIN relations r ON r.oid = ev_class WHERE ev_type <> '1'
UNION SELECT 'trigger', owner, name, '', '', '' FROM columns WHERE computed
-- A partition's rows are also its parent's, and so are its triggers.
UNION SELECT 'parent', child, parent, '', '', '' FROM kin
UNION SELECT 'view', child, parent, '', '', '' FROM kin
UNION SELECT 'trigger', parent, proname::text, '', '', ''
    FROM kin JOIN relations r ON r.name = child JOIN pg_trigger ON tgrelid = r.oid
    JOIN pg_proc p ON p.oid = tgfoid WHERE NOT tgisinternal
UNION SELECT 'delete', parent, parent_column, child, child_column,
        CASE confdeltype WHEN 'c' THEN 'cascade' WHEN 'n' THEN 'set null' ELSE 'set default' END
    FROM links WHERE confdeltype IN ('c', 'n', 'd')
UNION SELECT 'update', parent, parent_column, child, child_column, 'cascade'
    FROM links WHERE confupdtype IN ('c', 'n', 'd')
