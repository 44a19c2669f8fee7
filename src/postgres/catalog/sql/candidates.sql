-- Follows used.sql: the tables, views and functions that it has found.
select lower(relname) as word, case relkind when 'v' then 'view' else 'table' end as kind,
       case relkind when 'v' then pg_get_viewdef(oid) else '' end as source,
       json_build_object('oid', oid::int8, 'name', oid::regclass::text) as table
from pg_class join used using (oid)
where catalog = 'pg_class'::regclass and relkind in ('r', 'p', 'v', 'm', 'f')
union all
select lower(proname),
       case when lanname not in ('sql', 'plpgsql') then 'foreign_function'
            when exists (
                select from pg_depend join used u on (u.catalog, u.oid) = (classid, objid)
                where (refclassid, refobjid) = (p.tableoid, p.oid)
                  and (classid in ('pg_operator'::regclass, 'pg_cast'::regclass) or objid in (select aggfnoid from pg_aggregate))
            ) then 'hidden_function'
            when exists (select from pg_type where oid = proargtypes[0] and typtype = 'c') then 'row_function'
            else 'function' end,
       concat_ws(';', pg_get_expr(proargdefaults, 0), prosrc, pg_get_function_sqlbody(p.oid)), null
from pg_proc p join used using (oid) join pg_language l on l.oid = prolang
where catalog = 'pg_proc'::regclass and lanname not in ('c', 'internal')
