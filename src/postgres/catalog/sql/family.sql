-- $1 is the table, $2 the publication and $3 the outbox's trigger. It takes no lock on a table,
-- as pg_publication_tables would.
with recursive tree (oid, depth) as (
    select to_regclass($1)::oid, 0
    union
    select inhrelid, depth + 1 from pg_inherits join tree on inhparent = tree.oid and not inhdetachpending
),
bases (oid, base) as (
    select oid, typbasetype from pg_type where typtype = 'd'
    union
    select bases.oid, typbasetype from bases join pg_type t on t.oid = base and typtype = 'd'
),
index_columns as not materialized (
    select i.*, attname, position
    from pg_index i
    cross join unnest(indkey::int2[]) with ordinality as k (number, position)
    join pg_attribute on attrelid = indrelid and attnum = number
    where indisvalid and position <= indnkeyatts
)
select
    c.oid::int8 as oid,
    format('%I.%I', nspname, relname) as name,
    c.oid::regclass::text as short_name,
    relkind::text as kind,
    relispartition as partition,
    relpersistence = 'p' as logged,
    relfilenode::int8 as file,
    pg_has_role(relowner, 'usage') as owned,
    has_any_column_privilege(c.oid, 'select') as readable,
    row_security_active(c.oid) as row_security,
    relreplident = 'f' as full_identity,
    array(
        select attname from index_columns
        where indrelid = c.oid and indimmediate
          and (relreplident = 'd' and indisprimary or relreplident = 'i' and indisreplident)
        order by position
    ) as identity,
    array(
        select attname from index_columns where indrelid = c.oid and indisprimary order by position
    ) as primary_key,
    array(
        select json_agg(attname) from index_columns
        where indrelid = c.oid and indisunique and indpred is null and indexprs is null group by indexrelid order by indexrelid
    ) as unique,
    relrowsecurity as has_policies,
    array(
        select distinct attname from pg_policy p
        join pg_depend on (classid, objid, refobjid) = (p.tableoid, p.oid, c.oid)
        join pg_attribute on (attrelid, attnum) = (c.oid, refobjsubid)
        where polrelid = c.oid and relrowsecurity and polcmd in ('r', '*')
    ) as policy_columns,
    array(select attname from index_columns where indrelid = c.oid and position = 1) as indexed,
    array(
        select attname from pg_index
        join pg_attribute on attrelid = indrelid and attnum = substring(indexprs::text from ':varattno ([0-9]+)')::int2
        where indrelid = c.oid and indisvalid and indkey[0] = 0
          and indexprs::text like '({FUNCEXPR :funcid ' || 'lower(text)'::regprocedure::oid || ' %'
    ) as indexed_in_lower_case,
    array(
        select json_build_object(
            'name', attname,
            'number', attnum,
            'version', xmin::text,
            'declared', format_type(atttypid, atttypmod),
            'base', (
                select json_build_object('name', typname, 'schema', nspname, 'is_enum', typtype = 'e')
                from pg_type t join pg_namespace on pg_namespace.oid = typnamespace
                where typtype <> 'd'
                  and t.oid = any (atttypid || array(select base from bases where oid = atttypid))),
            'generated', attgenerated <> '',
            'is_virtual', attgenerated = 'v',
            'looks_secret', LOOKS_SECRET,
            'is_readable', has_column_privilege(c.oid, attnum, 'select'),
            'is_never_null', attnotnull and not exists (
                select from pg_constraint where conrelid = c.oid and contype = 'n' and not convalidated),
            'is_compared_by_trigger', exists (
                select from pg_trigger where tgrelid = c.oid and tgname = $3 and position(
                    decode('003d', 'hex') || convert_to(attname, getdatabaseencoding()) || decode('00', 'hex')
                    in decode('00', 'hex') || tgargs) > 0),
            'in_trigger', exists (
                select from pg_trigger where tgrelid = c.oid and tgname = $3 and position(
                    decode('00', 'hex') || convert_to(attname, getdatabaseencoding()) || decode('00', 'hex')
                    in decode('00', 'hex') || tgargs) > 0),
            'has_own_collation', attcollation not in (0, 100),
            'deterministic', not exists (
                select from pg_collation where oid = attcollation and not collisdeterministic))
        from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped
        order by attnum
    ) as columns,
    lineage::int8[] as ancestors,
    array(select xmin::text from pg_inherits where inhrelid = c.oid and depth > 0 order by inhseqno) as attachments,
    exists (select from pg_publication_rel r join pg_publication p on p.oid = prpubid where prrelid = c.oid and pubname = $2) as is_listed,
    (
        select json_build_object(
            'has_row_filter', terms ->> 'prqual' is not null,
            'columns', array(
                select attname from pg_attribute
                where attrelid = above.oid and attnum > 0 and not attisdropped and coalesce(
                    nullif(terms -> 'prattrs', 'null') @> to_jsonb(attnum),
                    attgenerated = '' or attgenerated::text = to_jsonb(p) ->> 'pubgencols')))
        from pg_publication p
        join pg_class above on above.oid = any (c.oid || lineage)
        left join lateral (
            select to_jsonb(r), prpubid from pg_publication_rel r where prrelid = above.oid offset 0
        ) membership (terms, publication) on publication = p.oid
        where pubname = $2 and (terms is not null or puballtables or above.relnamespace in (select SCHEMAS))
        order by terms ->> 'prqual' is null, terms ->> 'prattrs' is null limit 1
    ) as published,
    array(
        select r.oid::int8
        from (select * from pg_publication_rel where prrelid = any (c.oid || lineage) offset 0) r
        join pg_publication p on p.oid = prpubid
        where pubname = $2 order by 1
    ) as memberships,
    (
        select json_build_array(xmin::text, encode(tgargs, 'hex')) from pg_trigger
        where tgrelid = c.oid and tgname = $3 and tgenabled in ('O', 'A')
    ) as trigger,
    exists (select from pg_trigger where tgrelid = c.oid and tgname = $3 and tgenabled = 'A') as trigger_always_fires
from tree
join pg_class c using (oid)
join pg_namespace n on n.oid = relnamespace
cross join lateral (select array(select relid::oid from pg_partition_ancestors(c.oid))) a (lineage)
order by depth, c.oid
