# The server with Redis as a tier, and a first model for it. docs/docker.md has the commands.
name: recpod

x-recpod: &recpod
  build: .
  user: "65534:65534" # nobody
  init: true
  volumes:
    - work:/work

services:
  train:
    <<: *recpod
    entrypoint: [sh, -ec]
    command:
      - |
        ls -d models/clicks/[1-9]* 2>/dev/null && exit
        recpod train synthetic:clicks --model dlrm --out runs/dlrm
        # A linear baseline wins on these made-up clicks. With real data, leave out --force.
        recpod export runs/dlrm --to models --name clicks --force

  server:
    <<: *recpod
    # Beyond loopback the admin routes need a token. If you set none, they get one that nobody knows.
    entrypoint: [sh, -ec]
    command:
      - |
        unknown=$$(python -c 'import secrets; print(secrets.token_hex())')
        export RECPOD_ADMIN_TOKEN="$${RECPOD_ADMIN_TOKEN:-$$unknown}"
        exec recpod serve models --host 0.0.0.0 --http-port 8000 --grpc-port 8001 \
          --metrics-port 8002 --model-control-mode poll --cache 10%
    environment:
      RECPOD_RAM: redis://redis:6379
      RECPOD_ADMIN_TOKEN:
      RECPOD_TOKEN:
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    depends_on:
      train:
        condition: service_completed_successfully
      redis:
        condition: service_healthy
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          from http.client import HTTPConnection
          link = HTTPConnection("127.0.0.1", 8000)
          link.request("GET", "/v2/health/ready")
          raise SystemExit(link.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 5m
    stop_grace_period: 40s # it has 30 to answer what it has taken
    restart: unless-stopped

  redis:
    image: redis:7
    # It saves nothing, since the server fills it again from the disk.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 5s
      timeout: 5s
    restart: unless-stopped

volumes:
  work:
