<?php
// Laravel's cache, with the database and prefixes that a new project's config gives it.

use Illuminate\Cache\RedisStore;
use Illuminate\Cache\Repository;
use Illuminate\Redis\RedisManager;

require 'Illuminate/Cache/autoload.php';
require 'Illuminate/Redis/autoload.php';
require __DIR__ . '/serve.php';

// It connects on first use, which is after the fork.
$redis = new RedisManager(null, 'phpredis', [
    'options' => ['prefix' => 'laravel-database-'],
    'cache' => ['host' => '127.0.0.1', 'port' => getenv('CACHE_PORT'), 'database' => 1],
]);
$cache = new Repository(new RedisStore($redis, 'laravel-cache-', 'cache'));

serve(function (string $action, array $ids) use ($cache) {
    $keys = array_map(fn ($id) => "product:$id", $ids);
    return ['value' => match ($action) {
        'get' => $cache->remember($keys[0], TTL, fn () => find($ids[0])),
        'get_many' => $cache->many($keys),
        'set_many' => $cache->putMany(array_combine($keys, array_map('find', $ids)), TTL),
    }];
});
