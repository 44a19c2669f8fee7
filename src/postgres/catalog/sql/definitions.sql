-- Follows used.sql: hashes of all that it has found. $3 is the outbox.
, sources (source) as (
    select $1 union all select prosrc from pg_proc join used using (oid) where catalog = 'pg_proc'::regclass
),
named_settings (name) as (
    select lower(match[1]) from sources, regexp_matches(source, 'current_setting\s*\(\s*''(\w+\.[\w.]+)''', 'gi') match
),
columns as (
    select attrelid, attnum, attname, atttypid, atttypmod, attcollation, attnotnull, attacl, (
        select hashtextextended(row(adrelid, adnum, adbin)::text, 0) from pg_attrdef
        where (adrelid, adnum) = (attrelid, attnum) and attgenerated <> '') as generated_by
    from pg_attribute join used on attrelid = used.oid
    where catalog = 'pg_class'::regclass and attnum > 0 and not attisdropped
),
relations (oid, hashes) as (
    select oid, (
        select json_build_array(
            coalesce(sum(generated_by), 0) + hashtextextended(row(oid, case relkind when 'm' then relfilenode end, coalesce(
                array_agg(row(attname, atttypid, atttypmod, attcollation) order by attnum), '{}'))::text, 0),
            coalesce(json_object_agg(attname, hashtextextended(row(oid, attnum, attname, atttypid, attcollation, generated_by,
                -- A size that changes a table's values also rewrites it.
                case when relkind not in ('r', 'p') or atttypid <> all ('{varchar,numeric}'::regtype[]) then atttypmod end,
                case relkind when 'm' then relfilenode end)::text, 0)), '{}'))
        from columns where attrelid = oid)
    from pg_class join used using (oid) where catalog = 'pg_class'::regclass
),
-- A row's xmin also shows a change that was undone between two looks.
definitions (catalog, oid, definition) as (
    select 0::oid, 0::oid, name || '=' || current_setting(name, true) from named_settings
    union all
    select catalog, used.oid, row(p.oid, p.xmin, (select xmin from pg_aggregate where aggfnoid = p.oid))::text
    from pg_proc p join used on used.oid = p.oid where catalog = 'pg_proc'::regclass
    union all
    select catalog, used.oid, row(r.oid, r.xmin)::text from pg_rewrite r join used on used.oid = r.oid where catalog = 'pg_rewrite'::regclass
    union all
    select catalog, used.oid, row(p.oid, p.xmin)::text from pg_policy p join used on used.oid = p.oid where catalog = 'pg_policy'::regclass
    union all
    select catalog, used.oid, row(oid, 'row security')::text from pg_class join used using (oid) where catalog = 'pg_class'::regclass and relrowsecurity
    union all
    select catalog, used.oid, row(used.oid, enumlabel, enumsortorder)::text from pg_enum join used on enumtypid = used.oid
    union all
    select catalog, used.oid, row(oid, castfunc, castmethod)::text from pg_cast join used using (oid) where catalog = 'pg_cast'::regclass
    union all
    select catalog, used.oid, row(oid, oprcode::oid)::text from pg_operator join used using (oid) where catalog = 'pg_operator'::regclass
    union all
    select catalog, used.oid, map::text from pg_ts_config_map map join used on mapcfg = used.oid
    union all
    select catalog, used.oid, row(oid, dictinitoption)::text from pg_ts_dict join used using (oid) where catalog = 'pg_ts_dict'::regclass
    union all
    select catalog, used.oid, row(oid, extversion)::text from pg_extension join used using (oid) where catalog = 'pg_extension'::regclass
    union all
    select 0, 0, setting
    from (
        select unnest(setconfig) from pg_db_role_setting
        where setdatabase in (0, (select oid from pg_database where datname = current_database()))
          and setrole in (0, (select oid from pg_roles where rolname = session_user))
        union all
        select lower(name collate "C") || '=' || case when name = 'TimeZone' and IS_IN_UTC then 'UTC' else current_setting(name) end
        from unnest(VALUE_SETTINGS) name
    ) settings (setting)
    where setting collate "C" ~* '^(timezone|intervalstyle|extra_float_digits|bytea_output|search_path|role|lc_[mnt][oui]\w+|default_text_search_config|xmlbinary)='
       or lower(split_part(setting, '=', 1)) in (table named_settings)
),
-- A new label changes no value, unless the SQL lists labels. The numbers are those of enum_first to enum_range.
hashes as (
    select catalog, oid, hashtextextended(definition, 0) as hash,
           catalog = 'pg_type'::regclass
           and not exists (select from sources where source ~* 'enum_(first|last|range)')
           and not exists (select from pg_rewrite r join used u on u.oid = r.oid where ev_action::text ~ ':funcid 35(2[89]|3[01]) ')
           and not exists (select from pg_proc p join used u on u.oid = p.oid where prosqlbody::text ~ ':funcid 35(2[89]|3[01]) ') as is_label
    from definitions
),
branches as (
    select by_table::int8 as table, (select attname from pg_attribute where (attrelid, attnum) = (by_table, by_column)) as column,
           coalesce(sum(hash) filter (where not is_label), 0) as others,
           coalesce(array_agg(hash) filter (where is_label), '{}') as labels,
           coalesce(array_agg(oid::int8) filter (where catalog = 'pg_class'::regclass and oid is not null), '{}') as relations
    from reached left join hashes using (catalog, oid) group by by_table, by_column
),
-- What decides the route's dependencies, and none of its values.
traits (trait) as (
    select row(attrelid, attnum, attname, atttypid, attcollation, attnotnull, attacl)::text from columns
    union all
    select row(oid, relname, relreplident, relacl, relowner, array(
        select row(indexrelid, indisvalid, indisreplident) from pg_index where indrelid = oid order by indexrelid))::text
    from pg_class join used using (oid) where catalog = 'pg_class'::regclass
)
select (select coalesce(sum(hash), 0) from hashes) as others,
       (select json_agg(branches order by "table", "column") from branches) as branches,
       -- Emptying the outbox loses changes.
       coalesce((select hashtextextended(relfilenode::text, 0) from pg_class where oid = to_regclass($3)), 0) as outbox,
       (select coalesce(json_object_agg(oid, hashes), '{}') from relations) as relations,
       (select coalesce(sum(hashtextextended(trait, 0)), 0) from traits) as traits
