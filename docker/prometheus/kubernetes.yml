# Jobs to add to your own Prometheus, for the pods of docker/kubernetes. Scraping by annotation would send no token.
# Mount the secret onnstream-scrape-token at /etc/onnstream-scrape-token in Prometheus's pod.
scrape_configs:
  - job_name: onnstream-learner
    authorization:
      credentials_file: /etc/onnstream-scrape-token/token
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [default] # only where onnstream runs, since each pod that matches is sent the token
        selectors:
          - role: pod
            label: app.kubernetes.io/name=onnstream,app.kubernetes.io/component=learner
    relabel_configs:
      - target_label: model
        replacement: default
  - job_name: onnstream-server
    authorization:
      credentials_file: /etc/onnstream-scrape-token/token
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [default]
        selectors:
          - role: pod
            label: app.kubernetes.io/name=onnstream,app.kubernetes.io/component=server
    relabel_configs:
      - target_label: model
        replacement: default
