tokens:
  - name: admin
    role: admin
    namespaces: ['*']
    sha256: 9c1c1111ede2b3c62c6f19f156c83112819335ddf3b48758d1800774116ce9aa
  - name: worker
    role: worker
    namespaces: [team]
    sha256: 665f29f6282bd2421df0e5059e29f9fb5ea31013c22b0756cd1fd416a8edda38
  - name: router
    role: router
    namespaces: [team]
    sha256: 38b4f21244b9524f650e80ac17cb83ee53c99db9bedadcba984ade8b9c7d8690
