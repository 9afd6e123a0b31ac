global:
  scrape_interval: 5s # also `timeInterval` in Grafana's data source
  evaluation_interval: 5s

rule_files: [alerts.yml]

# Workers serve their own rank's series too. Scraping them as well would count every room twice.
scrape_configs:
  - job_name: kvbus-ranks
    static_configs:
      - targets: ["metrics:9400"]
  - job_name: kvbus-gateway
    static_configs:
      - targets: ["gateway:8000"]
