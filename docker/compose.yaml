# The demo's shop, for trying snowshed. Its passwords are public, so only loopback is published.
#   docker compose -f docker/compose.yaml up --build
#   redis-cli -p 6380 get product:42
name: snowshed

x-snowshed: &snowshed
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    SNOWSHED_CONFIG: /etc/snowshed/snowshed.toml
    SNOWSHED_LISTEN: 0.0.0.0:6380
    SNOWSHED_ADMIN: 0.0.0.0:9380
    SNOWSHED_REDIS: redis://redis:6379
    # Beyond loopback, snowshed insists on verified TLS unless the URL says otherwise.
    SNOWSHED_POSTGRES: postgres://app@postgres/shop?sslmode=disable
    SNOWSHED_POSTGRES_PASSWORD: app
  volumes:
    - ./shop.toml:/etc/snowshed/snowshed.toml:ro
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  snowshed:
    <<: *snowshed
    ports:
      - 127.0.0.1:6380:6380
      - 127.0.0.1:9380:9380
    # Longer than drain_timeout.
    stop_grace_period: 30s
    depends_on:
      setup:
        condition: service_completed_successfully

  setup:
    <<: *snowshed
    command: [setup]
    depends_on:
      redis:
        condition: service_healthy
      postgres:
        condition: service_healthy

  redis:
    image: redis:7.4-alpine
    # It has no password, and its clients come from other containers.
    command: [redis-server, --protected-mode, "no", --appendonly, "yes", --maxmemory, 256mb, --maxmemory-policy, volatile-lru]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep PONG]
      interval: 1s
      retries: 60

  postgres:
    image: postgres:17-alpine
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=1GB]
    environment:
      POSTGRES_PASSWORD: postgres
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./initdb.sql:/docker-entrypoint-initdb.d/initdb.sql:ro
      - ./shop.sql:/shop/shop.sql:ro
    healthcheck:
      # Over TCP, which stays closed until the shop is seeded.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, app, -d, shop]
      interval: 1s
      retries: 60

volumes:
  redis:
  postgres:
