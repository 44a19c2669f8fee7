-- $1 is the publication, and $2 the first version that guards a generated replica identity.
array(
    select c.oid::regclass::text
    from pg_publication_rel r
    join pg_publication p on p.oid = prpubid
    join pg_class c on c.oid = prrelid
    left join pg_index i on indrelid = c.oid and indimmediate
        and (relreplident = 'd' and indisprimary or relreplident = 'i' and indisreplident)
    where pubname = $1 and relkind = 'r' and (
        relreplident <> 'f' and indexrelid is null
        or current_setting('server_version_num')::int >= $2::int and exists (
            select from pg_attribute
            where attrelid = c.oid and attgenerated <> '' and not attisdropped
              and (relreplident = 'f' or attnum = any ((indkey::int2[])[:indnkeyatts - 1]))
              and not coalesce(
                  nullif(to_jsonb(r) -> 'prattrs', 'null') @> to_jsonb(attnum),
                  attgenerated::text = to_jsonb(p) ->> 'pubgencols'))))
