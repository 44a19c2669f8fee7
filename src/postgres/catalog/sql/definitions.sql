-- Everything of the users' that a route's SQL can reach. $1 is that SQL, $2 a JSON list of its
-- tables and $3 the outbox. Postgres records no dependencies for a function's body, so names are
-- matched as words.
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
        select 'pg_class'::regclass, typrelid from pg_type
        where used.catalog = 'pg_type'::regclass and oid = used.oid
        union all
        select tableoid, oid from pg_cast
        where used.catalog = 'pg_type'::regclass and used.oid in (castsource, casttarget)
    ) found (catalog, oid)
    -- Lower numbers are Postgres's own.
    where found.oid >= 16384
),
sources (source) as (
    select $1 union all select prosrc from pg_proc join used using (oid) where catalog = 'pg_proc'::regclass
),
named_settings (name) as (
    select lower(match[1]) from sources, regexp_matches(source, 'current_setting\s*\(\s*''(\w+\.[\w.]+)''', 'gi') match
),
-- A row's xmin also shows a change that was undone between two looks.
definitions (definition) as (
    select row(adrelid, adnum, adbin)::text from pg_attrdef join used on adrelid = used.oid
    where exists (select from pg_attribute where (attrelid, attnum) = (adrelid, adnum) and attgenerated <> '')
    union all
    select name || '=' || current_setting(name, true) from named_settings
    union all
    select row(p.oid, p.xmin, (select xmin from pg_aggregate where aggfnoid = p.oid))::text
    from pg_proc p join used on used.oid = p.oid where catalog = 'pg_proc'::regclass
    union all
    select row(r.oid, r.xmin)::text from pg_rewrite r join used on used.oid = r.oid where catalog = 'pg_rewrite'::regclass
    union all
    select row(oid, case relkind when 'm' then relfilenode end, array(
        select row(attname, atttypid, atttypmod, attcollation) from pg_attribute
        where attrelid = oid and attnum > 0 and not attisdropped order by attnum))::text
    from pg_class join used using (oid) where catalog = 'pg_class'::regclass
    union all
    select row(used.oid, enumlabel, enumsortorder)::text from pg_enum join used on enumtypid = used.oid
    union all
    select row(oid, castfunc, castmethod)::text from pg_cast join used using (oid) where catalog = 'pg_cast'::regclass
    union all
    select row(oid, oprcode::oid)::text from pg_operator join used using (oid) where catalog = 'pg_operator'::regclass
    union all
    select map::text from pg_ts_config_map map join used on mapcfg = used.oid
    union all
    select row(oid, dictinitoption)::text from pg_ts_dict join used using (oid) where catalog = 'pg_ts_dict'::regclass
    union all
    select row(oid, extversion)::text from pg_extension join used using (oid) where catalog = 'pg_extension'::regclass
    union all
    -- Emptying the outbox loses changes.
    select relfilenode::text from pg_class where oid = to_regclass(nullif($3, ''))
    union all
    select setting
    from (
        select unnest(setconfig) from pg_db_role_setting
        where setdatabase in (0, (select oid from pg_database where datname = current_database()))
          and setrole in (0, (select oid from pg_roles where rolname = session_user))
        union all
        select name || '=' || case when name = 'timezone' and IS_IN_UTC then 'UTC' else current_setting(name) end
        from unnest(array['timezone', 'intervalstyle', 'extra_float_digits', 'bytea_output', 'search_path',
                          'lc_monetary', 'lc_numeric', 'lc_time', 'default_text_search_config', 'xmlbinary']) name
    ) settings (setting)
    where setting ~* '^(timezone|intervalstyle|extra_float_digits|bytea_output|search_path|role|lc_[mnt][oui]\w+|default_text_search_config|xmlbinary)='
       or lower(split_part(setting, '=', 1)) in (table named_settings)
)
select
    (select coalesce(sum(hashtextextended(definition, 0)), 0)::text from definitions) as digest,
    array(
        select json_build_object('oid', oid::int8, 'name', oid::regclass::text, 'kind', relkind::text)
        from pg_class join used using (oid) where catalog = 'pg_class'::regclass and relkind in ('r', 'p', 'm', 'f')
          and exists (
              select from pg_proc p join used u using (oid)
              where u.catalog = 'pg_proc'::regclass and strpos(lower(concat(prosrc, pg_get_function_sqlbody(p.oid))), lower(relname)) > 0)
          and $4::bool
    ) as tables_in_functions,
    (
        select (regexp_match(source, '(\m(?:now|timeofday|lo_get|random|random_normal|gen_random_uuid|uuidv[47]|(?:clock|statement|transaction)_timestamp)(?=\s*\()|\mage(?=\s*\((?:[^(),]|\([^()]*\))*\))|\m(?:current_date|current_time(?:stamp)?|localtime(?:stamp)?)\M|''(?:now|today|tomorrow|yesterday)''(?=\s*::\s*(?:text\s*\)?\s*::\s*)?(?:date|time))|(?<=(?:date|timestamp|timestamptz|[<>]=?)\s{0,4})''(?:now|today|tomorrow|yesterday)'')', 'i'))[1] as name
        from (
            table sources
            union all
            select case when not $4::bool then null
                        when catalog = 'pg_proc'::regclass then pg_get_function_sqlbody(oid)
                        when catalog = 'pg_rewrite'::regclass then pg_get_ruledef(oid) end
            from used
        ) sources (source)
        where $4::bool
        order by name nulls last limit 1
    ) as clock
