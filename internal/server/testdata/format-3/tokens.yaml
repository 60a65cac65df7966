tokens:
  - name: worker
    role: worker
    namespaces: [team]
    sha256: 5a4d11acb2e2e33490546e9308fb78e5876e1deb317d25bd72ab028a1af3a818
  - name: router
    role: router
    namespaces: [team]
    sha256: a2864d17254ee0a0d8137bdaba65b230efb1683ce30527cfc94d4fd5fefcb2a2
  - name: admin
    role: admin
    namespaces: ['*']
    sha256: c48252f579bf07778d107b6026807172588cf8d5478fcfe57200a964275ebe7d
