-- Everything of the users' that a route's SQL can reach. $1 is that SQL, and $2 a JSON list
-- of its tables. Postgres records no dependencies for a function's body, so names are matched as
-- words. Another file ends the query.
with recursive used (catalog, oid) as (
    select 0::oid, 0::oid
    union
    select 'pg_class'::regclass::oid, to_regclass(name)::oid from json_array_elements_text($2::json) name
    union
    select found.* from used cross join lateral (
        select named.catalog, named.oid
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
        select refclassid, refobjid from pg_depend
        where classid = used.catalog and objid = used.oid and deptype in ('n', 'i', 'e')
        union all
        select tableoid, oid from pg_rewrite
        where used.catalog = 'pg_class'::regclass and ev_class = used.oid and rulename = '_RETURN'
        union all
        select tableoid, oid from pg_policy where used.catalog = 'pg_class'::regclass and polrelid = used.oid
        union all
        select 'pg_class'::regclass, typrelid from pg_type
        where used.catalog = 'pg_type'::regclass and oid = used.oid
        union all
        select tableoid, oid from pg_cast
        where used.catalog = 'pg_type'::regclass and used.oid in (castsource, casttarget)
    ) found (catalog, oid)
    -- Lower numbers are Postgres's own.
    where found.oid >= 16384
)
