-- Follows used.sql: a digest of all that it has found. $3 is the outbox.
, sources (source) as (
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
select coalesce(sum(hashtextextended(definition, 0)), 0)::text as digest from definitions
