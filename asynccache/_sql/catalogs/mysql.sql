-- The rows that catalog.py describes. It sees only what this user has some privilege on.
SELECT 'table', table_name, count(*), '', '', '' FROM information_schema.tables
    WHERE table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')
        AND table_type <> 'VIEW'
    GROUP BY table_name
UNION ALL SELECT 'column', table_name, column_name, count(*), '', ''
    FROM information_schema.columns
    WHERE table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')
        AND find_in_set('select', privileges) AND find_in_set('update', privileges)
    GROUP BY table_name, column_name
-- A generated column changes by itself.
UNION ALL SELECT IF(generation_expression <> '', 'trigger', 'default'), table_name, column_name,
        '', '', ''
    FROM information_schema.columns
    WHERE table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')
        AND (is_nullable = 'NO' OR column_default <> 'NULL' OR extra <> '')
UNION ALL SELECT 'view', table_name, view_definition, '', '', '' FROM information_schema.views
    WHERE table_schema NOT IN ('mysql', 'sys')
UNION ALL SELECT 'routine', routine_name, coalesce(routine_definition, IF(
        routine_type = 'PROCEDURE' OR sql_data_access = 'MODIFIES SQL DATA',
        'execute insert into', 'execute'
    )), '', '', ''
    FROM information_schema.routines WHERE routine_schema NOT IN ('mysql', 'sys')
UNION ALL SELECT 'trigger', event_object_table, action_statement, '', '', ''
    FROM information_schema.triggers WHERE trigger_schema <> 'sys'
UNION ALL SELECT kind, k.referenced_table_name, referenced_column_name, k.table_name, column_name,
        IF(kind = 'delete', delete_rule, update_rule)
    FROM information_schema.key_column_usage k
    JOIN information_schema.referential_constraints r
        ON (r.constraint_schema, r.constraint_name, r.table_name)
            = (k.constraint_schema, k.constraint_name, k.table_name)
    JOIN (SELECT 'delete' AS kind UNION SELECT 'update') kinds
    WHERE k.referenced_table_name IS NOT NULL
        AND IF(kind = 'delete', delete_rule, update_rule) NOT IN ('NO ACTION', 'RESTRICT')
