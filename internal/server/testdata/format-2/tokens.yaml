tokens:
  - name: admin
    role: admin
    namespaces: ['*']
    sha256: 39ce844a6d802b7479c5d8395868bc699c650081e960e560a46efb3b8cbf3c3a
  - name: worker
    role: worker
    namespaces: [team]
    sha256: 14d2b87159c6e62bcc8a73d54b20c457c98f8e2eb5e4825988a95d437b67ad33
  - name: router
    role: router
    namespaces: [team]
    sha256: e7bf79dfdd386cb46309eeef891300c48f48e39d6f4f899270938eef57b9a9f7
