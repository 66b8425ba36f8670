services:
  default:
    image: deb:12
    x-local: true
    command: tail -f /dev/null
    init: true
    user: dev
    working_dir: /home/dev
    network_mode: none
    stop_grace_period: 1s
