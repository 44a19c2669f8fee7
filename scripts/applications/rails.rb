# Rails's RedisCacheStore. driver.py has the protocol.
require "active_support"
require "active_support/cache"
require "active_support/cache/redis_cache_store"
require "json"
require "socket"

ActiveSupport::Cache.format_version = 7.1

TTL = 300
# Its entry runs out each second, and is then rebuilt from a hit.
HOT_ROW = 302
# A connection for each thread, as the Rails guide advises. The default handler only logs.
CACHE = ActiveSupport::Cache::RedisCacheStore.new(
  redis: ConnectionPool.new(size: 100) { Redis.new(url: "redis://127.0.0.1:#{ENV.fetch("CACHE_PORT")}", timeout: 1) },
  pool: false,
  error_handler: ->(exception:, **) { Thread.current[:hidden] = exception.inspect }
)

def find(id)
  TCPSocket.open("127.0.0.1", ENV.fetch("DATABASE_PORT")) do |database|
    database.write("#{id}\n")
    JSON.parse(database.read)
  end
end

def perform(action, ids)
  case action
  when "get"
    CACHE.fetch("product:#{ids[0]}", expires_in: ids[0] == HOT_ROW ? 1 : TTL, race_condition_ttl: 5) { find(ids[0]) }
  when "get_many" then CACHE.read_multi(*ids.map { |id| "product:#{id}" })
  when "set_many" then CACHE.write_multi(ids.to_h { |id| ["product:#{id}", find(id)] }, expires_in: TTL) && nil
  end
end

def answer(tag, action, ids)
  { tag: tag, value: perform(action, ids), hidden: Thread.current[:hidden] }
rescue => error
  { tag: tag, error: error.inspect }
end

$stdin.each_line do |line|
  Thread.new { $stdout.syswrite("#{JSON.generate(answer(*JSON.parse(line)))}\n") }
end
