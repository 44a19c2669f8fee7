-- The shop that scripts/demo and Compose serve. Run it as the role that snowshed connects as:
-- only a table's owner can publish it.

create table products (
    id integer primary key,
    name text not null,
    category text not null,
    price numeric(8, 2) not null,
    stock integer not null
);

create table sales (
    id bigint generated always as identity primary key,
    product_id integer not null,
    quantity integer not null
);

insert into products
select id,
    (array['Alpine', 'Glacier', 'Powder', 'Summit', 'Tundra', 'Cornice', 'Drift'])[1 + id % 7]
        || ' ' || category || ' ' || id,
    category,
    19.99 + id * 37 % 480,
    100 + id * 13 % 400
from generate_series(1, 10000) as id,
    lateral (select (array['skis', 'boots', 'poles', 'gloves', 'goggles'])[1 + id % 5]) as kind (category);

insert into sales (product_id, quantity)
select 1 + floor(10000 * random() ^ 3), 1 + n % 3
from generate_series(1, 200000) as n;

-- Reads every sale: the kind of query that is worth caching.
create function bestsellers(wanted text) returns jsonb
language sql stable
return (
    select jsonb_agg(top order by sold desc, name)
    from (
        select name, sum(quantity) as sold
        from sales join products on products.id = product_id
        where category = wanted
        group by name
        order by sold desc, name
        limit 3
    ) as top
);

analyze products, sales;
