-- The rows that catalog.py describes.
WITH objects AS (
    SELECT type, name, tbl_name, sql FROM sqlite_master
    UNION ALL SELECT type, name, tbl_name, sql FROM sqlite_temp_master WHERE type <> 'table'
), plain AS (
    SELECT name, sql FROM objects WHERE type = 'table' AND instr(lower(sql), 'create virtual') <> 1
), columns AS (
    SELECT t.name AS owner, c.* FROM plain t, pragma_table_xinfo(t.name) c
), links AS (
    SELECT t.name AS child, k.*, coalesce(
        k."to", (SELECT name FROM pragma_table_info(k."table") WHERE pk = k.seq + 1)
    ) AS parent_column
    FROM plain t, pragma_foreign_key_list(t.name) k
)
SELECT 'table', name, 1, '', '', '' FROM objects WHERE type = 'table'
UNION ALL SELECT 'column', owner, name, 1, '', '' FROM columns
UNION ALL SELECT 'default', owner, name, '', '', '' FROM columns WHERE dflt_value IS NOT NULL OR pk
-- A virtual table may show another table's content.
UNION ALL SELECT 'view', name, sql, '', '', '' FROM objects
    WHERE type = 'view' OR instr(lower(sql), 'create virtual') = 1
UNION ALL SELECT 'trigger', tbl_name, sql, '', '', '' FROM objects WHERE type = 'trigger'
-- A generated column changes by itself, and ON CONFLICT REPLACE deletes rows.
UNION ALL SELECT 'trigger', owner, name, '', '', '' FROM columns WHERE hidden
UNION ALL SELECT 'trigger', name, 'delete from ' || name, '', '', '' FROM plain
    WHERE instr(lower(sql), 'conflict') AND instr(lower(sql), 'replace')
UNION ALL SELECT 'delete', "table", parent_column, child, "from", on_delete FROM links
    WHERE on_delete NOT IN ('NO ACTION', 'RESTRICT')
UNION ALL SELECT 'update', "table", parent_column, child, "from", on_update FROM links
    WHERE on_update NOT IN ('NO ACTION', 'RESTRICT')
