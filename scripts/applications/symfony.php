<?php
// Symfony's RedisAdapter.

use Psr\Log\AbstractLogger;
use Symfony\Component\Cache\Adapter\RedisAdapter;
use Symfony\Component\Cache\LockRegistry;

require 'Symfony/Component/Cache/autoload.php';
// Debian's autoloader lacks this class, whose name is one odd byte.
require_once 'Symfony/Component/Cache/Traits/ValueWrapper.php';
require __DIR__ . '/serve.php';

// The adapter logs its failures as warnings, and goes on.
class LastWarning extends AbstractLogger
{
    public ?string $message = null;

    public function log($level, $message, array $context = []): void
    {
        if ($level === 'warning') {
            $this->message = $message;
        }
    }
}

function set_many(RedisAdapter $cache, array $rows): bool
{
    foreach ($cache->getItems(array_keys($rows)) as $key => $item) {
        $cache->saveDeferred($item->set($rows[$key])->expiresAfter(TTL));
    }
    return $cache->commit();
}

// Lazy, as FrameworkBundle makes it, so it connects after the fork.
$redis = RedisAdapter::createConnection('redis://127.0.0.1:' . getenv('CACHE_PORT'), ['lazy' => true]);
$cache = new RedisAdapter($redis, 'shop');
$cache->setLogger($warning = new LastWarning());
// Symfony's own lock against stampedes is on under a web server, but off on the command line.
$cache->setCallbackWrapper([LockRegistry::class, 'compute']);

serve(function (string $action, array $ids) use ($cache, $warning) {
    $keys = array_map(fn ($id) => "product.$id", $ids);
    $value = match ($action) {
        'get' => $cache->get($keys[0], function ($item) use ($ids) {
            $item->expiresAfter(TTL);
            return find($ids[0]);
        }),
        'get_many' => array_map(fn ($item) => $item->get(), [...$cache->getItems($keys)]),
        'set_many' => set_many($cache, array_combine($keys, array_map('find', $ids))),
    };
    return ['value' => $value, 'hidden' => $warning->message];
});
