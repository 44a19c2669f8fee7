<?php
// What the PHP applications share. driver.py has the protocol.

const TTL = 300;

// Standard output is for replies.
ini_set('display_errors', 'stderr');

function find(int $id): ?array
{
    $database = stream_socket_client('tcp://127.0.0.1:' . getenv('DATABASE_PORT'));
    fwrite($database, "$id\n");
    return json_decode(stream_get_contents($database), true, flags: JSON_THROW_ON_ERROR);
}

// Each request gets a process, and so a connection, of its own. $perform gives the reply's fields.
function serve(callable $perform): void
{
    pcntl_signal(SIGCHLD, SIG_IGN);
    while ($line = fgets(STDIN)) {
        if (pcntl_fork() !== 0) {
            continue;
        }
        // Nothing else would end a request that hangs.
        pcntl_alarm(20);
        [$tag, $action, $ids] = json_decode($line);
        try {
            $reply = $perform($action, $ids);
        } catch (Throwable $error) {
            $reply = ['error' => $error->getMessage()];
        }
        echo json_encode(['tag' => $tag] + $reply) . "\n";
        exit;
    }
}
