-- Compose's Postgres runs this once, as the superuser. snowshed's role needs no more than this.
create role app login replication password 'app';
create database shop owner app;
\connect shop app
\include /shop/shop.sql
