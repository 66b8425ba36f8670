//! Docker Compose.

use super::*;

const PROJECT: &str = "
name: shop
services:
  db:
    image: ${BOX}
    command: sh -c 'sleep 0.5; exec payload listen 0.0.0.0:80 sleep 600'
    volumes: ['data:/data']
    init: true
    healthcheck: {test: [CMD, payload, connect, '127.0.0.1:80'], interval: 100ms, retries: 500}
  app:
    image: ${BOX}
    command: payload connect db:80 listen 0.0.0.0:80 sleep 600
    ports: ['8080:80']
    init: true
    restart: unless-stopped
    healthcheck: {test: 'payload connect 127.0.0.1:80', interval: 100ms, retries: 500}
    depends_on: {db: {condition: service_healthy}}
volumes: {data: {}}
";

#[test]
fn a_service_waits_for_the_health_of_another_and_reaches_it_by_name() {
    needs_client!("docker/bin/docker-compose");
    let rig = Rig::new();
    let host = Host::new(&rig);
    rig.write("compose.yaml", PROJECT);
    let script = "mkdir -p client/cli-plugins; ln -s $(which docker-compose) client/cli-plugins
        docker compose up --wait; docker compose logs --no-log-prefix app; rootfs/bin/payload connect 127.0.0.1:8080
        docker compose ps --format '{{.Service}} {{.Health}}'; docker inspect -f '{{.RestartCount}}' shop-app-1
        before=$(docker ps -q); docker compose up --wait; test \"$before\" = \"$(docker ps -q)\"
        docker compose exec -T app cat /data/seed; docker compose down -v; docker volume ls -q; docker network ls -qf type=custom";
    assert_eq!(
        host.sh(script),
        "hello\nhello\napp healthy\ndb healthy\n0\nfrom the image\n"
    );
    host.assert_empty();
}
