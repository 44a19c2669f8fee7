-- Everything of the users' that a route's SQL can reach. $1 is that SQL, and $2 a JSON list
-- of its tables. Postgres records no dependencies for a function's body, so names are matched as
-- words. Another file ends the query.
-- What only a column's type leads to is listed with that table and column, and all else with zeros.
with recursive reached (catalog, oid, by_table, by_column) as (
    select 0::oid, 0::oid, 0::oid, 0
    union
    select 'pg_class'::regclass::oid, to_regclass(name)::oid, 0, 0 from json_array_elements_text($2::json) name
    union
    select found.catalog, found.oid, case when by_table = 0 and found.number > 0 then used.oid else by_table end,
           case when by_table = 0 then found.number else by_column end
    from reached used cross join lateral (
        select named.catalog, named.oid, 0
        from (
            select array(
                select distinct unnest(array[match[1], lower(match[1]), replace(match[1], '""', '"')])::name
                from unnest(array['([^\x01-\x23\x25-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]+)', '"((?:[^"]|"")+)"',
                                  '([-+*/<>=~!@#%^&|`?]+)']) pattern,
                     regexp_matches(source, pattern, 'g') match)
            from (
                select $1 where used.catalog = 0
                union all
                select concat(prosrc, ' ', proconfig) from pg_proc
                where used.catalog = 'pg_proc'::regclass and oid = used.oid
            ) sources (source)
            offset 0
        ) text (words)
        cross join lateral (
            select tableoid, oid, pronamespace from pg_proc where proname = any (words)
            union all
            select tableoid, oid, relnamespace from pg_class
            where relname = any (words) and relkind in ('r', 'p', 'v', 'm', 'f')
            union all
            select tableoid, oid, typnamespace from pg_type where typname = any (words)
            union all
            select tableoid, oid, oprnamespace from pg_operator where oprname = any (words) and oid >= 16384
            union all
            select tableoid, oid, cfgnamespace from pg_ts_config where cfgname = any (words)
        ) named (catalog, oid, schema)
        join pg_namespace n on n.oid = named.schema
        where nspname = any (words || current_schemas(false))
           or n.oid = (select pronamespace from pg_proc where used.catalog = 'pg_proc'::regclass and oid = used.oid)
        union all
        select refclassid, refobjid, objsubid from pg_depend
        where classid = used.catalog and objid = used.oid and deptype in ('n', 'i', 'e')
        union all
        select tableoid, oid, 0 from pg_rewrite
        where used.catalog = 'pg_class'::regclass and ev_class = used.oid and rulename = '_RETURN'
        union all
        select tableoid, oid, 0 from pg_policy where used.catalog = 'pg_class'::regclass and polrelid = used.oid
        union all
        select 'pg_class'::regclass, typrelid, 0 from pg_type
        where used.catalog = 'pg_type'::regclass and oid = used.oid
        union all
        select tableoid, oid, 0 from pg_cast
        where used.catalog = 'pg_type'::regclass and used.oid in (castsource, casttarget)
    ) found (catalog, oid, number)
    -- Lower numbers are Postgres's own.
    where found.oid >= 16384
),
used as (select distinct catalog, oid from reached)
